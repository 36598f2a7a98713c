"""The daemon: configuration, health and time go in; maps and BGP routes come out."""
