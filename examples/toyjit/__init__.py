"""A small Scheme, compiled to ARM64 and run under Unicorn. See docs/embedding.md.

reader -> syntax -> codegen -> frame -> link -> runtime  ->  heap
 text      tree     routines   prologs  image   exceptions   collections
"""
