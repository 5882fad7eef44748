def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a batch of 2, to see that the benchmarks run")
