from klink_fast.bench.suites import SUITES, suite
from klink_fast.training import choose_device


def pytest_addoption(parser):
    parser.addoption("--suite", choices=SUITES, help="the rows; by default the device's")
    parser.addoption("--best", action="store_true", help="also compile baselines on a CPU")


def pytest_generate_tests(metafunc):
    kind, option = choose_device().type, metafunc.config.getoption
    rows = suite(option("suite") or ("gpu" if kind == "cuda" else "cpu"), kind)
    pairs = [(row, side) for row in rows for side in row.sides(kind == "cuda" or option("best"))]
    metafunc.parametrize("row, side", pairs, ids=[f"{row.name}:{side}" for row, side in pairs])
