import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))  # it runs isolated, which starts sooner

from tests.support.puppet.stdio import main

main(sys.argv[1], json.loads(sys.argv[2]))
