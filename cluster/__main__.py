from warmfleet.cluster.cli import main

main()
