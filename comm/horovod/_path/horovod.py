"""Found in place of Horovod under `accl run`."""

import sys

import accl.horovod.redirect

accl.horovod.redirect.install()
sys.modules[__name__] = accl.horovod
