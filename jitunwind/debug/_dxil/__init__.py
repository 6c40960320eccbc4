"""The layers under `jitunwind.debug.dxil`: container, bitstream, values, metadata."""
