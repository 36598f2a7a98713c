"""What balancers share through etcd: the services, who is alive, and health verdicts."""
