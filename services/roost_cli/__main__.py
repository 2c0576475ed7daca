from roost_cli.main import main

main()
