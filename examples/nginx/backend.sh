#!/bin/sh
# Run on each nginx host: takes the VIPs, accepts the balancers' packets, and starts nginx.
set -e

lbctl agent attach --interface eth0 --vip 203.0.113.10 2001:db8:f::10 --from 192.0.2.0/24
exec nginx -e stderr -c "$(cd "$(dirname "$0")" && pwd)/nginx.conf" -g 'daemon off;'
