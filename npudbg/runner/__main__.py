"""Where the child process of a run starts."""

from npudbg.runner.child import main

main()
