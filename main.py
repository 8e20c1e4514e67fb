"""Runs the command line from a checkout: python main.py train tiny_lm"""

from trainer.cli.main import main

if __name__ == "__main__":
    main()
