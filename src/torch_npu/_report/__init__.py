"""The porting report: gathered from each process's journal, then shown in the terminal or as JSON, HTML or SARIF."""
