from lbctl.lab.host import wait_for

ONE, TWO, TWO6 = "10.0.1.11", "10.0.1.12", "2001:db8:b::12"


def backends(balancer):
    return {row["address"] for row in balancer.api.service("web")["backends"]}


def wait_for_backends(balancer, *addresses):
    wait_for(lambda: backends(balancer) == set(addresses), f"the backends to be {addresses[:4]}")


def problems(balancer):
    return "\n".join(w for w in balancer.api.status(brief=True)["warnings"] if "discover" in w)


def wait_for_problem(balancer, words):
    wait_for(lambda: words in problems(balancer), f"a warning with {words!r}")


def stored(balancer):
    return balancer.directory / "state/eth0/discovered/web.json"
