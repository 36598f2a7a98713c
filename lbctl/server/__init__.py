"""The API, metrics and the status page. They read the published state, and own none."""
