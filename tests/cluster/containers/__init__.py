"""A package, so that the testbed is taken down before the tests of other schedulers begin."""
