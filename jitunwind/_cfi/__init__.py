"""DWARF call frame information, written from rules: a function's own, or those of its blocks.

http://refspecs.linux-foundation.org/LSB_5.0.0/LSB-Core-generic/LSB-Core-generic/ehframechpt.html
"""
