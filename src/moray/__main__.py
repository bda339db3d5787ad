from moray.cli.main import main

main()
