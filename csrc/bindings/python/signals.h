#pragma once

// Python runs a signal's handler whenever its main thread runs Python code or asks for it. While a
// call is writing to arrays, that thread must do neither.
namespace accl::python {

// Throws KeyboardInterrupt if Ctrl-C should end the main thread's wait, and runs no handler. Call
// it under the GIL. A program's own SIGINT handler is put off until the wait is over, and a second
// Ctrl-C before then is taken as if there were no such handler.
void check_ctrl_c();

// For Config::interrupt, on any thread and without the GIL. What they raise stays in the thread's
// Python state, for without_gil() to find, so that the core never owns a Python object.
void interrupt_on_ctrl_c();
// This one runs all handlers. It is for start-up, which has no arrays.
void interrupt_on_any_signal();

}  // namespace accl::python
