from darkpy.cli.main import main

main()
