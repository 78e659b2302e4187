import logging

from keras_ensemblekit.utils.logs import verbosity_scope

logger = logging.getLogger("keras_ensemblekit.example")


def test_verbose_0_suppresses_info_but_not_warnings(capsys):
    with verbosity_scope(0):
        logger.info("suppressed")
        logger.warning("warning")
    logger.info("restored")
    assert capsys.readouterr().err == "warning\nrestored\n"
