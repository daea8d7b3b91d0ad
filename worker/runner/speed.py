"""How fast a device should be, going by what it is."""

# Dense 16-bit operations a second of one streaming multiprocessor, from NVIDIA's data sheets
_PROCESSOR_FLOPS = {(8, 0): 2.9e12, (9, 0): 7.5e12, (10, 0): 15e12, (10, 3): 15e12}
_OTHER_PROCESSOR_FLOPS = 1.3e12  # Desktop and inference cards lie within a factor of two of this.


def peak_flops(capability: tuple[int, int], num_processors: int) -> float:
    return num_processors * _PROCESSOR_FLOPS.get(capability, _OTHER_PROCESSOR_FLOPS)
