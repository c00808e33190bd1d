"""The private names of torch that the package uses, apart from the names of operators."""
