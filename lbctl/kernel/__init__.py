"""Thin, typed access to the kernel: BPF through libbpf, and the network through netlink."""
