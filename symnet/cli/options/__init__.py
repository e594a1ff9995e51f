"""A file of options per subcommand. So that --help is quick, none may import torch, SymPy or NumPy."""
