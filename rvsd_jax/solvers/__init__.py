"""Iterative solvers on stacks of operators, one to a file. None of them judges its answer."""
