"""All else is in setup.cfg. Keystone has no wheel for musl, and no marker tells musl from glibc."""

import platform
import sys
from configparser import ConfigParser

from setuptools import setup

config = ConfigParser()
config.read("setup.cfg", encoding="utf-8")
requirements = config["options"]["install_requires"].strip().splitlines()
if sys.platform == "linux" and platform.libc_ver()[0] != "glibc":
    requirements = [each for each in requirements if not each.startswith("keystone")]
setup(install_requires=requirements)
