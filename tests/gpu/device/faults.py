"""The kinds of mistake that the simulated device finds."""


class DeviceFault(BaseException):
    """It is no `Exception`, so that code which recovers from errors cannot hide one."""


class HiddenWait(DeviceFault):
    """The host stops for the device while serving, other than at an event."""


class Race(DeviceFault):
    """Nothing orders two uses of the same bytes, and one of them changes or frees them."""


class WrongDevice(DeviceFault):
    """An operation is given memory that it cannot reach."""


class IllegalCapture(DeviceFault):
    """A graph could not be captured, or its replay would use memory that has been freed."""
