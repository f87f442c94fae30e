if __name__ == "__main__":
    try:
        from tunewell.cli.main import main
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    main()
