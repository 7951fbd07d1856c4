"""Joins environments to learning: the server, who is born, how agents act, and the runner."""

from forge.trinity import smith
from forge.trinity.ann import ANN
from forge.trinity.config import Config
from forge.trinity.god import God
from forge.trinity.pantheon import Pantheon
from forge.trinity.recipes import load_config
from forge.trinity.sword import Sword
from forge.trinity.trinity import Trinity

__all__ = ["ANN", "Config", "God", "Pantheon", "Sword", "Trinity", "load_config", "smith"]
