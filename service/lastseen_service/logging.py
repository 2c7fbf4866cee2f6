"""Where the service's processes write their log."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for name in "lastseen", "lastseen_core":
        logging.getLogger(name).setLevel(logging.INFO)
