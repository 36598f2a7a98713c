"""Doctor on a balancer with a filter."""

from tests.doctor.conftest import Report, configured, web
from tests.filters.samples import build, function

# All IPv4 from 203.0.0.0/8, which is where the answers to doctor's probes come from.
DROP_ANSWERS = """
unsigned char *frame = (void *)(long)ctx->data;
if (frame + 34 > (unsigned char *)(long)ctx->data_end) return XDP_PASS;
return frame[12] == 8 && frame[13] == 0 && frame[26] == 203 ? XDP_DROP : XDP_PASS;
"""


def test_a_filter_that_drops_the_probes_is_named(lab, balancer, tmp_path):
    harmless = build(tmp_path / "harmless.o", function("return XDP_PASS;"))
    greedy = build(tmp_path / "greedy.o", function(DROP_ANSWERS))
    with configured(balancer, f'filters = ["{harmless}", "{greedy}"]\n' + web(lab)):
        report = Report(balancer)
    assert report.text("filters", "ok").startswith("harmless passed")
    assert report.text("filters", "warning").startswith("greedy passed")
