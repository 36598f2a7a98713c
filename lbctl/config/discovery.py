"""The keys of a service that say where its backends are found."""

from lbctl.config.values import Section


class Discoverable(Section):
    pass
