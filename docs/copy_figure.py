"""Write docs/stages.png, the README's picture: the first figure stored in the tour."""

import base64
import json
from pathlib import Path

docs = Path(__file__).parent
cells = json.loads((docs.parent / "notebooks" / "00_tour.ipynb").read_bytes())["cells"]
results = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
(docs / "stages.png").write_bytes(base64.b64decode(next(data["image/png"] for data in results if "image/png" in data)))
