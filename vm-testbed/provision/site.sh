# shellcheck shell=sh disable=SC2034
# What the site's provisioning scripts share. The addresses are those of the namespace lab.

VIP4=203.0.113.10
VIP6=2001:db8:f::10
CHECKOUT=/vagrant
VENV=/opt/lbctl

# Usage: join NETWORK HOST
# Gives the machine its addresses on a network, now and at each boot, and sets $interface.
# The default route stays with Vagrant's own network.
join() {
	case $1 in
	clients) number=0 ipv4=198.51.100. ipv6=2001:db8:c:: ;;
	balancers) number=1 ipv4=192.0.2. ipv6=2001:db8:a:: ;;
	backends) number=2 ipv4=10.0.1. ipv6=2001:db8:b:: ;;
	esac
	mac=$(printf 02:1b:c7:00:%02d:%02d "$number" "$2")
	interface=$(ip -brief link | awk -v mac="$mac" '$3 == mac { print $1 }')
	: "${interface:?no interface has the address $mac}"

	{
		printf '[Match]\nMACAddress=%s\n[Network]\nIPv6AcceptRA=no\n' "$mac"
		printf 'Address=%s\n' "$ipv4$2/24" "$ipv6$2/64"
		[ "$2" = 1 ] || routes_through_router
	} >"/etc/systemd/network/10-$1.network"
	systemctl --quiet enable systemd-networkd
	systemctl restart systemd-networkd
	/lib/systemd/systemd-networkd-wait-online --interface "$interface:routable" --ipv4 --ipv6
}

# The VIPs' range is among them: a balancer's health checks need a route to it.
routes_through_router() {
	for prefix in 198.51.100. 192.0.2. 10.0.1. 203.0.113.; do
		[ $prefix = "$ipv4" ] ||
			printf '[Route]\nDestination=%s\nGateway=%s\n' ${prefix}0/24 "${ipv4}1"
	done
	printf '[Route]\nDestination=2001:db8::/32\nGateway=%s\n' "${ipv6}1"
}

install_lbctl() {
	$CHECKOUT/scripts/install-packages python3-venv libbpf1
	[ -x $VENV/bin/pip ] || python3 -m venv $VENV
	$VENV/bin/pip install --quiet $CHECKOUT
	ln -sf $VENV/bin/lbctl /usr/local/bin
}

start() {
	systemctl daemon-reload
	systemctl --quiet enable "$@"
	systemctl restart "$@"
}
