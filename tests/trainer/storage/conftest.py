from tests.support.object_stores import *  # noqa: F403
