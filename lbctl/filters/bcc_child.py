"""Compiles C with BCC. The system's Python runs this file, so it imports nothing of lbctl.

The arguments are the number of a socket and the compiler's flags; the source is on standard
input. It sends back descriptors: a file of JSON, and then the maps that BCC has made.
"""

import ctypes
import importlib
import json
import os
import socket
import sys

NO_BCC = 3


def main() -> int:
    try:
        bcc = importlib.import_module("bcc")
    except ImportError:
        return NO_BCC
    try:
        compiled = bcc.BPF(text=sys.stdin.buffer.read(), cflags=sys.argv[2:])
    except Exception:  # BCC raises nothing narrower, and the compiler has said why
        return 1
    lib, module = bcc.lib, ctypes.c_void_p(compiled.module)
    lib.bpf_table_name.restype = ctypes.c_char_p
    functions = [lib.bpf_function_name(module, n) for n in range(lib.bpf_num_functions(module))]
    maps = {
        lib.bpf_table_name(module, n).decode(): lib.bpf_table_fd_id(module, n)
        for n in map(ctypes.c_size_t, range(lib.bpf_num_tables(module)))
    }
    result = {
        "license": lib.bpf_module_license(module).decode(),
        "functions": {name.decode(): compiled.dump_func(name).hex() for name in functions},
        "maps": maps,
    }
    with os.fdopen(os.memfd_create("result"), "w") as file:
        json.dump(result, file)
        file.seek(0)
        parent = socket.socket(fileno=int(sys.argv[1]))
        socket.send_fds(parent, [b"."], [file.fileno(), *maps.values()])
    return 0


if __name__ == "__main__":
    sys.exit(main())
