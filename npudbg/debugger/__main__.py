"""Where the child process of a run starts."""

from npudbg.debugger.child import main

main()
