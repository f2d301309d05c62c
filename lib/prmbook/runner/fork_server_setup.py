"""The first module that the fork server preloads. Importing it configures the process, so import it nowhere else."""

import gc
import os

os.setsid()  # Ctrl-C during the other imports would print a traceback
gc.disable()  # imports create little garbage, and collecting it takes a tenth of their time
# Without the freeze, a kernel's first collection would write to every inherited object, and so copy its page.
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
