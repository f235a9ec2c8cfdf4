"""`python -m modelyard`, which is also what torchrun starts."""

from modelyard.cli.main import main

if __name__ == "__main__":
    main()
