from npudbg.cli import main

main()
