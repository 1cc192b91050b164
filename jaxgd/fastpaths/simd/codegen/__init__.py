"""From that graph to machine code, through LLVM."""
