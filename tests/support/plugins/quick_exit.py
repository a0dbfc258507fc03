"""A plugin for the pytests that tests start. It saves a fifth of their time.

pytest and Python search every object for garbage as they end. Those that exist by now are
pytest's own modules, so they can be passed over.
"""

import gc

gc.freeze()
