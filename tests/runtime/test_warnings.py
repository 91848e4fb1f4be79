"""What any rank warns of reaches the console, once."""

import logging
import os
import warnings

import zerotrain


class Warner(zerotrain.Hook):
    def before_train(self, run):
        logging.getLogger("zerotrain.recipes").warning("All ranks say this.")
        if run.rank == 1:
            logging.getLogger("zerotrain.recipes").warning("Only rank 1 says this.")
            logging.warning("The user logs this.")
            warnings.warn("The user warns of this.", stacklevel=1)
            os.write(2, b"An engine chatters.\n")


def test_each_warning_is_shown_once_and_the_chatter_is_not(project):
    project.configure({"hooks": [dict(type=f"{__name__}:Warner")]})
    done = project.train("--nproc", 2)
    shown = done.stdout + done.stderr
    for text in ("All ranks say this.", "Only rank 1 says this.", "The user logs this.", "The user warns of this."):
        assert shown.count(text) == 1, shown
    assert "chatters" not in shown and "chatters" in (project.run / "logs" / "rank1.log").read_text()
