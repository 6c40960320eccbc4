"""Where in the source a walked frame is."""

from jitunwind.debug._location import Location
from jitunwind.debug._source_map import SourceMap

__all__ = ["Location", "SourceMap"]
