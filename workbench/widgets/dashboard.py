"""The widget for a dashboard visitor, restricted by the server's access settings."""

import json
import os
from pathlib import Path

from workbench.loading.sources import AccessPolicy
from workbench.widgets.servers import SETTINGS_VARIABLE
from workbench.widgets.workbench import Workbench


def create_visitor_workbench() -> Workbench:
    settings = json.loads(os.environ.get(SETTINGS_VARIABLE, '{"directory": ".", "models": []}'))
    return Workbench(access=AccessPolicy(Path(settings["directory"]), settings["models"]))
