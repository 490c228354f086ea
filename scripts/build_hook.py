"""Compiles libhotroute and the ONNX Runtime provider into the package. If it cannot, the rest still installs."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LibraryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        libraries = runpy.run_path(str(Path(self.root, "src/hotroute/runtime/native/library.py")))
        self._scratch = tempfile.TemporaryDirectory()
        in_place = version == "editable"
        for library in (libraries["RUNTIME"], libraries["PROVIDER"]):
            target = library.path if in_place else Path(self._scratch.name, library.path.name)
            try:
                library.compile(self.metadata.version, target)
            except OSError as error:
                self.app.display_warning(f"{target.name} is left out: {error}")
                continue
            if not in_place:
                build_data["force_include"][str(target)] = str(library.path.relative_to(Path(self.root, "src")))
                build_data["pure_python"] = False
                build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
