from lease_reaper.cli.app import main

main()
