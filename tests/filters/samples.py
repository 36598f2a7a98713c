"""Small filters for the tests."""

from pathlib import Path

from hatch_build import compile_bpf

EXAMPLE = Path(__file__).parents[2] / "examples" / "reflection.c"
UNSAFE = "return *(char *)(long)ctx->data;"


def function(body, name="sample", section="xdp"):
    attribute = f'__attribute__((section("{section}")))' if section else ""
    return f"#include <linux/bpf.h>\n{attribute} int {name}(struct xdp_md *ctx) {{ {body} }}\n"


def build(output, text, *flags):
    (source := output.with_suffix(".src.c")).write_text(text)
    compile_bpf(source, output, *flags)
    return str(output)
