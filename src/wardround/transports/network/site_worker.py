"""A site's loop on the network: pass each task to the site and upload the result, until the model is finished."""

import time

from wardround.errors import ProtocolError, format_list
from wardround.federation.site import UnattendedSite
from wardround.log import get_logger
from wardround.models.model import Model
from wardround.serialization import TensorFile
from wardround.transports.network.client import MAX_BACKOFF_SECONDS, CoordinatorClient, TaskSupersededError
from wardround.transports.network.messages import RoundTask

logger = get_logger(__name__)


def run_site_worker(client: CoordinatorClient, site: UnattendedSite) -> Model:
    """Return the finished model. An error ends the loop; the coordinator sees only that no update arrives."""
    while True:
        task = client.wait_for_task()
        if site.client.name in task.absent:
            raise ProtocolError(
                f"The study has continued without {site.client.name!r}, and a site cannot join midway. Ask the "
                "coordinator for the model, or to be in the next study."
            )
        try:
            if task.step == "finished":
                return site.load_model(_download_model(client, task))
            if task.attempt == 2:
                logger.warning("The coordinator asks for %s without %s.", task, format_list(task.absent, 100))
            client.upload_update(task, _create_update(client, site, task))
            logger.info("Answered %s.", task)
        except TaskSupersededError:
            time.sleep(MAX_BACKOFF_SECONDS)


def _create_update(client: CoordinatorClient, site: UnattendedSite, task: RoundTask) -> TensorFile:
    if task.step == "evaluation":
        return site.create_evaluation(_download_model(client, task), task.absent)
    state_file = client.download_file(task.state, "state") if task.state else None
    return site.create_update(state_file, task.absent, task.withdrawals)


def _download_model(client: CoordinatorClient, task: RoundTask) -> TensorFile:
    if not task.model:
        raise ProtocolError(f"The coordinator's task (step={task.step!r}) names no model. Tell the coordinator.")
    return client.download_file(task.model, "model")
