from discover.cli.main import main

main()
