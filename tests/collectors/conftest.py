import contextlib
import time

import pytest
from support import slow

from shmreplay import Collectors


@pytest.fixture(scope="module", params=["alone", slow("crowded")])
def company(request, tmp_path_factory):
    """What else a training script runs, none of which may change what its collectors do."""
    with contextlib.ExitStack() as stack:
        if request.param == "crowded":

            def evaluate(worker):
                while True:
                    worker.report(), time.sleep(0.1)

            from torch.utils.data import DataLoader
            from torch.utils.tensorboard import SummaryWriter
            from tqdm import tqdm

            batches = iter(DataLoader(range(99), num_workers=2))
            stack.callback(batches._shutdown_workers)
            folder = tmp_path_factory.mktemp("runs")
            stack.enter_context(tqdm(total=9, file=stack.enter_context((folder / "bar").open("w"))))
            stack.enter_context(SummaryWriter(folder)).add_scalar("loss", next(batches), 0)
            stack.enter_context(Collectors(evaluate, 1))
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Only the exhaustive run crowds a test that is slow anyway, or has another owner."""
    for item in items:
        is_crowded = "company" in item.fixturenames and item.callspec.params["company"] == "crowded"
        if is_crowded and (len([*item.iter_markers("slow")]) > 1 or "owner" in item.fixturenames):
            item.add_marker(pytest.mark.exhaustive)
