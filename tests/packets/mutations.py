"""Frames for property tests: sound ones with a few bytes changed, cut off or added."""

from hypothesis import strategies as st

TELLING_BYTES = [0, 1, 4, 5, 6, 8, 17, 0x20, 0x40, 41, 43, 44, 0x45, 0x4F, 51, 58, 60, 0x80, 0xFF]


@st.composite
def mutated(draw, seeds):
    frame = bytearray(draw(st.sampled_from(seeds)))
    values = st.sampled_from(TELLING_BYTES) | st.integers(0, 255)
    for at, value in draw(st.lists(st.tuples(st.integers(0, 130), values), max_size=3)):
        frame[at % len(frame)] = value
    if draw(st.integers(0, 3)) == 3:
        del frame[draw(st.integers(14, len(frame))) :]
    if draw(st.integers(0, 3)) == 3:
        frame += draw(st.binary(max_size=64))
    return bytes(frame)
