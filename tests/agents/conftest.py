def pytest_addoption(parser):
    parser.addoption("--agents-env", default=".venv-agents", help="the directory in which the agents are installed")
