from hypdist.cli import main

main()
