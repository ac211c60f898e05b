from accl.errors import Error


class HorovodInternalError(Error):
    """A call failed because of another rank, or of the group. `ranks` are those at fault."""
